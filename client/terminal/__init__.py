"""What `pyrite-client` shows and keeps."""
