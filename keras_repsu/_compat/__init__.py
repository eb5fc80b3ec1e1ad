"""Every private or experimental upstream API. Backends are imported only on use."""
