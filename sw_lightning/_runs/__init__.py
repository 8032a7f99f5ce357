"""What estimators and recipes share: a run's folder and files, its Trainer, and launchers."""
