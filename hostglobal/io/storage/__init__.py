"""Files: finding them, reading their bytes, and noticing when they change.

Start with `files`, which has `File`, the one interface that formats read through. The rest is:

- a file on a disk: `local`, with `handles` to limit how many are open;
- a file at a URL: `remote` for buckets and web servers, and `hub` for Hugging Face's hub. Under
  the first are `downloads`, `clients`, `given_keys` and `credentials`; under the second,
  `hub_links`, `hub_requests` and `kept_files`; and under both, `urls`, `requests`, `failures` and
  `event_loop`;
- reading: `ranges` for many pieces of many files, with `mapped`; `compression` for a whole file;
  and `background`, the threads that read ahead;
- keeping what one pass over a file has read for the next: `spool`, with `copies` and `scratch`;
- writing: `folders`, and `uploads`;
- `listing`, which turns a user's paths into files. It alone uses the cache, and so sits above it.
"""
