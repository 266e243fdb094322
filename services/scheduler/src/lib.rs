//! One rank's batching, pages, prefix cache and index mapper.
