"""What clients and services say to each other: the job API, internal messages, errors and addresses."""
