"""The Textual app: its one widget, its keys, and all that surrounds the current view."""
