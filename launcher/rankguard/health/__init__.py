"""From probe results to findings. `preflight` runs before every launch; `survey` is `check`."""
