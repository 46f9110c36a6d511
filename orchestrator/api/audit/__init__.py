"""The audit routes, and the page that uses them."""
