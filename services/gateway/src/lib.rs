//! The public gRPC and OpenAI HTTP interfaces.
