"""The server of the browser pages, and HTML reports."""
