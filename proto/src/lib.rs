//! Baton's gRPC definitions and their generated code.
