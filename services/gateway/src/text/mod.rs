//! Between text and ids. Nothing here knows of requests, protocols or the cluster.

mod conversation;
mod python_json;
mod stop;
mod template;
mod tokenizer;
mod utf8;

pub use conversation::{Conversation, Ending, ToolChoice};
pub use stop::Stops;
pub use template::{Template, special_token};
pub use tokenizer::Tokenizer;
pub use utf8::Utf8;
