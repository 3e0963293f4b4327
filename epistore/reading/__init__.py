"""From committed parts to arrays: mapped columns, the Store and its views, statistics, verify."""
