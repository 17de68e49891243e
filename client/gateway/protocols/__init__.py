"""Each HTTP API's requests and replies."""
