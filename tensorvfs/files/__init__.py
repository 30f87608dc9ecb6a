"""URIs as files: opening, transactions, copying and parallel reads."""
