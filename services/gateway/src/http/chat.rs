//! The fields of a body that only a chat has.

use serde_json::Value;

use super::body::{Body, only_for};
use crate::error::{Error, Result};
use crate::request::Prompt;
use crate::text::{Conversation, Ending, ToolChoice};

impl Body {
    pub fn chat(&mut self) -> Result<Prompt> {
        let messages =
            self.messages.take().ok_or_else(|| Error::invalid("messages", "is required"))?;
        let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
        variables.extend(self.documents.take().map(|list| ("documents".into(), list.into())));
        if let Some(effort) = self.reasoning_effort.take() {
            // Qwen's name for the switch, and DeepSeek's.
            for switch in ["enable_thinking", "thinking"] {
                variables.entry(switch).or_insert((effort != "none").into());
            }
            variables.insert("reasoning_effort".into(), effort.into());
        }
        let continued = self.continue_final_message.unwrap_or_default();
        Ok(Prompt::Chat(Conversation {
            messages,
            tools: self.tools.take().unwrap_or_default(),
            tool_choice: self.tool_choice.as_ref().map_or(Ok(ToolChoice::Auto), tool_choice)?,
            single_call: self.parallel_tool_calls == Some(false),
            variables,
            ending: Ending::new(self.add_generation_prompt, continued)?,
        }))
    }

    /// How many alternatives are wanted, if log-probabilities are.
    pub fn chat_logprobs(&self) -> Result<Option<u32>> {
        match (self.logprobs.as_ref().map_or(Some(false), Value::as_bool), self.top_logprobs) {
            (Some(true), top) => Ok(Some(top.unwrap_or(0))),
            (Some(false), None | Some(0)) => Ok(None),
            (Some(false), _) => Err(Error::invalid("top_logprobs", "needs `logprobs: true`")),
            (None, _) => Err(Error::invalid("logprobs", "must be true or false")),
        }
    }

    pub fn refuse_chat_fields(&self) -> Result<()> {
        let given = [
            ("messages", self.messages.is_some()),
            ("tools", self.tools.is_some()),
            ("tool_choice", self.tool_choice.as_ref().is_some_and(|choice| choice != "none")),
            ("top_logprobs", self.top_logprobs.is_some()),
            ("documents", self.documents.is_some()),
            ("reasoning_effort", self.reasoning_effort.is_some()),
            ("chat_template_kwargs", self.chat_template_kwargs.iter().flatten().count() > 0),
        ];
        only_for("/v1/chat/completions", given)
    }
}

fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => Err(Error::invalid("tool_choice", "must be `auto`, `none`, `required` or a function")),
    }
}
