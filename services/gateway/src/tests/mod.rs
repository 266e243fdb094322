//! The gateway on a made-up checkpoint: its parts alone, then both protocols over loopback in front
//! of a real coordinator, whose one worker says what each test tells it to.

pub mod checkpoint;
mod choices;
mod constraints;
mod grpc;
mod http;
mod loading;
mod rig;
mod templates;
mod transcripts;
mod turns;
mod validation;
