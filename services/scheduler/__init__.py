"""The scheduler: the job API, text, the queue and KV blocks. It never loads torch."""
