"""Frames of a video by number. PyAV does all the demuxing and decoding; our storage has the bytes.

    wholeness.py   whether a container is whole, which FFmpeg does not say
    track.py       `Track`: what PyAV tells of a video's packets, and which packets a frame needs
    scanning.py    makes a video's track, once, and keeps it for the process
    decoding.py    fetches some packets by range, and decodes them to RGB
    frames.py      the `Readable` behind a video's `Lazy`, and `hg.video.open`

A *packet* is the bytes of one frame, and packets are numbered in the order in which they are
decoded. *Frames* are numbered in the order in which they are shown. A *group* of pictures is a key
packet, from which decoding can start, and the packets up to the next one.
"""
