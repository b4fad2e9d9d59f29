"""Conversations as tokens and loss masks, by a model's own chat template.

A template is a Jinja program that prints a conversation as one text. Few say which parts of that
text are the assistant's, so most of this package finds that out, for any template, by experiment.
encoder.py takes each record through three stages, and is the place to start.

1. From a record to its conversations, in one form, with the messages that are targets:

    records.py         a record's columns, as they were written, whatever the file's format
    conversations.py   which columns make which conversations
    messages.py        from one column's value to checked messages
    repeats.py         a prompt that the next column has again
    schemas.py         the schemas of tools

2. From a conversation to its text, and the spans of the assistant's turns in that:

    formatter.py       runs this stage, with the help of the rest
    templates.py       finds a model's template
    renderer.py        renders by it, in the process of
    sandbox.py         which limits what a template can do
    forms.py           gives messages the form that the template takes
    control_tokens.py  keeps a message from forging a turn
    delimiters.py      learns what the template writes around a turn, from made-up conversations
    outlines.py        finds where each message's text lies, by rendering placeholders
    turns.py           finds the turns, between those texts, by those delimiters
    dropped.py         decides what to do if the template leaves some text out

3. The text is tokenized whole, as `transformers` does, and ../spans.py makes a mask of the spans.

image_encoder.py adds images to those stages, with the modules in ../images/.

released_chats.py says whether tokens that an earlier release stored are still right.
"""
