"""For the tests of other packages. It needs pytest."""
