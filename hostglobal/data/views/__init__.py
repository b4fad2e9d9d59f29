"""Views: readers that shape another reader's examples, and copy none."""
