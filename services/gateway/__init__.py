"""The gateway: HTTP in OpenAI's and Anthropic's words, and the web page. A client of the job API with no state."""
