"""Play environments of the library verifiers, in a process that Tandem calls their host."""
