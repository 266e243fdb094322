//! Errors in OpenAI's shape: the body of a refusal, or an event in a stream that has begun.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::Error;

/// The status and body that stand for `error`.
pub fn describe(error: &Error) -> (StatusCode, Value) {
    let (status, param, code) = match error {
        Error::Invalid { field, .. } => (StatusCode::BAD_REQUEST, Some(&**field), "invalid_value"),
        Error::Malformed(_) => (StatusCode::BAD_REQUEST, None, "invalid_body"),
        Error::TooLong(_) => (StatusCode::BAD_REQUEST, None, "context_length_exceeded"),
        Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, Some("model"), "model_not_found"),
        Error::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, None, "request_too_large"),
        Error::Unauthenticated(_) => (StatusCode::UNAUTHORIZED, None, "invalid_api_key"),
        Error::Busy(_) => (StatusCode::TOO_MANY_REQUESTS, None, "queue_full"),
        Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, None, "unavailable"),
        Error::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, None, "internal_error"),
    };
    (status, body(status, &error.message(), param, code))
}

/// The reply to a path or method that is not served.
pub fn no_route(status: StatusCode, message: &str) -> Response {
    (status, Json(body(status, message, None, "unknown_route"))).into_response()
}

fn body(status: StatusCode, message: &str, param: Option<&str>, code: &str) -> Value {
    let kind = match status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, body) = describe(&self);
        let mut response = (status, Json(body)).into_response();
        if matches!(self, Self::Busy(_) | Self::Unavailable(_)) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if let Self::Unauthenticated(_) = self {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
