"""From text to tokens, and from documents to packed rows."""
