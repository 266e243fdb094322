//! Baton's CPU back end.
