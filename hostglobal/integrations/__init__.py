"""Adapters that feed other libraries' trainers from a hostglobal YAML file.

    trainers            what the adapters share: rows of tokens, and a loader in step with a trainer
    state_arrays        a trainer's state as an array of a fixed size
    maxtext             the command that runs MaxText's trainer
    maxtext_settings    which of MaxText's settings can be honoured
    maxtext_pipelines   refuses the settings of MaxText's own input pipelines
    axlearn             an `Input` for AXLearn
    axlearn_labels      labels, as AXLearn's losses read them
    tunix               `train`, for Tunix's fine-tuning and DPO trainers
    tunix_losses        rows and pairs as Tunix's models take them, and their losses

No trainer is a dependency of hostglobal, so nothing is imported here. The adapter for Orbax is
`hostglobal.checkpoint`.
"""
