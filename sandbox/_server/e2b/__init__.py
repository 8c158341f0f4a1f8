"""The protocol of E2B's SDKs, as a front on the same sandboxes."""
