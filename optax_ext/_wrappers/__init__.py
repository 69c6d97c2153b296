"""Transformations that go before or around an optimizer."""
