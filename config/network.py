"""Whether a server answers. Clients retry for minutes where a firewall drops their packets."""

import http.client
import queue
import ssl
import threading
import urllib.error
import urllib.request


def is_reachable(url: str, timeout_s: float) -> bool:
    answers: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=timeout_s).close()
            answers.put(True)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # A certificate that only the real client trusts is an answer too.
            answers.put(
                isinstance(error, urllib.error.HTTPError) or isinstance(getattr(error, "reason", None), ssl.SSLError)
            )

    threading.Thread(target=ask, daemon=True).start()  # A name lookup heeds no timeout.
    try:
        return answers.get(timeout=timeout_s)
    except queue.Empty:
        return False
