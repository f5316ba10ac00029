"""The HTTP server: OpenAI's routes, with vLLM's and TGI's beside them."""
