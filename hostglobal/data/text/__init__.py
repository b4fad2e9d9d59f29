"""From text to tokens, and from documents to packed rows.

The public functions and their arguments are in data/sources/of_text.py and of_chats.py. Each of the
two jobs here works on one shard at a time, keeps its result in the cache, and gives a `View`.

Tokenizing, for `hg.sources.tokenized`, `chats` and `preferences`:

    tokenized.py        the dataset; start here
    token_files.py      each shard's tokens, as the cache keeps them
    token_writer.py     writes those files
    encoding.py         `Encoder`, which makes a document of each record, and the one for plain text
    chat/               the encoder for conversations
    tokenizer.py        one face for the libraries that tokenize
    special_tokens.py   finds text that spells a special token
    spans.py            from spans of characters to a mask of tokens
    findings.py         records that cannot be used, and warnings
    kept_columns.py     copies of the columns that `keep` passes on
    released_tokens.py  uses the tokens that an earlier release stored

Packing, for `hg.Pack`, takes documents from any dataset. Its steps are, in order:

    packed.py           the dataset; start here
    documents.py        reads documents: their lengths, and the tokens of some segments
    masks.py            reads one document's tokens and mask
    mask_survey.py      a pass over all documents, if the user names no mask. It asks
    boundaries.py       whether a document is padded or packed already, and
    mask_choice.py      which column is the mask
    planner.py          makes each shard's plan, by
    plans.py            the arithmetic of which document goes into which row, and
    plan_tables.py      keeps it in the cache
    rows.py             lays out the arrays of a batch of rows
    aligned.py          copies, and then lays out, the columns that `align` names

A *document* is the tokens of one text, perhaps with a *mask* that says which of them are *targets*
of the loss. A *segment* is the part of a document that lies in one row.

Nothing here loads JAX, since the workers of `hostglobal prepare` run this code.
"""
