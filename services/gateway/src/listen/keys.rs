//! API keys. They guard a whole router, so a route is closed unless it is added afterwards.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::error::Error;

/// Has `routes` refuse a call that has none of `keys`, before its body is read.
pub fn guard(routes: Router, keys: &Arc<[String]>, refuse: fn(Error) -> Response) -> Router {
    if keys.is_empty() {
        return routes;
    }
    let keys = keys.clone();
    routes.layer(from_fn(move |call: Request, next: Next| {
        let verdict = check(call.headers(), &keys);
        async move {
            match verdict {
                Ok(()) => next.run(call).await,
                Err(error) => refuse(error),
            }
        }
    }))
}

fn check(headers: &HeaderMap, keys: &[String]) -> Result<(), Error> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = value.and_then(|value| value.split_once(' '));
    let Some((_, given)) = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
    else {
        return Err(Error::Unauthenticated("an API key is needed, as `Authorization: Bearer KEY`"));
    };
    let known = keys.iter().any(|key| key.as_bytes().ct_eq(given.trim().as_bytes()).into());
    known.then_some(()).ok_or(Error::Unauthenticated("the API key is wrong"))
}
