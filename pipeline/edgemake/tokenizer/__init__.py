"""Reading tokenizers, rendering chats, and shipping both."""
