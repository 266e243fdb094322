//! The worker actor and its step loop.
