"""The hosted tool `web_search`: a search on the operator's back end, and the opening of pages."""
