"""What keeps the messages of one group apart from all others: tags, envelopes and boards."""
