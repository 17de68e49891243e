"""What more memory would buy, from a recording of the experts that tokens choose."""
