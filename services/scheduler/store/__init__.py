"""The parts of the job store. `job_store.py` is the way in."""
