//! The decision core, driven by hand.
