"""Other names for two functions of `rows.py`. Import them from there."""

from hostglobal.arrays.plan.rows import host_leaf_rows, note_host_rows

in_full_batch = host_leaf_rows
remember = note_host_rows
