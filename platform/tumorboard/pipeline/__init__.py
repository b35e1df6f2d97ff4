"""The search pipeline and its stages. Start reading at `search.py`."""
