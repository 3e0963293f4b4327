"""From a source to a store: settings, a plan, tasks that run anywhere, and receipts."""
