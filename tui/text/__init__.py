"""The text that both the screen and the printed reports show. Imports neither Textual nor Rich."""
