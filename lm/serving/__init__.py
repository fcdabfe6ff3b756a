"""A model behind OpenAI's API. It needs the extra `serve`."""
