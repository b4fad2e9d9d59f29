"""Images in conversations: from a record to their tokens, and from a row back to their bytes.

No image is copied to the cache. Tokenizing notes only where each one lies and how large it is, and
the image itself is read from the data with its example or its row.

    slots.py      `ImageSlots`, which says what text stands for an image
    files.py      one image as a record gives it: where its bytes are, its size, and reading it
    folders.py    which of a record's files an image's path starts from
    places.py     which of a record's values is the image for each part of its messages
    tokens.py     puts the images' text into a rendered conversation
    stored.py     the table of places and sizes, which lies beside the tokens
    documents.py  what `Pack` asks about the images of any view of conversations
    planning.py   refuses what cannot fit a row, and has the rest planned by
    plans.py      which arranges documents by their tokens and their images at once
"""
