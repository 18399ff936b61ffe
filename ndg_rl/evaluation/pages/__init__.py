"""The templates, settings and components of the HTML pages."""
