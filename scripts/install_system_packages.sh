#!/usr/bin/env bash
# install_system_packages.sh PROGRAM PACKAGE...: install Debian packages unless the program is there.
# Without the rights for that, the tests that need it are skipped.
program=$1
shift
command -v "$program" >/dev/null && exit 0
if [[ $EUID == 0 ]] && command -v apt-get >/dev/null; then
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
else
  echo "$program is missing, so some tests will be skipped. Debian has it in: $*"
fi
