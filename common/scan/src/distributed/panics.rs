//! Keeps a panic on a worker from passing for the end of a stage's rows.
//!
//! datafusion-distributed produces them in tasks that it never joins, so when one panics the stream
//! just ends. Any call during which this process panicked therefore ends with an error.

use std::panic;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use http_body_util::BodyExt;
use tonic::Status;
use tonic::body::Body;

static PANICS: AtomicU64 = AtomicU64::new(0);

/// Made when a call begins.
pub struct Watch {
    panics_before: u64,
}

impl Watch {
    pub fn start() -> Self {
        static HOOK: Once = Once::new();
        // A hook runs before unwinding, and so before the stream can end.
        HOOK.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |details| {
                PANICS.fetch_add(1, SeqCst);
                report(details);
            }));
        });
        Self {
            panics_before: PANICS.load(SeqCst),
        }
    }

    pub fn guard(self, reply: Body) -> Body {
        Body::new(reply.map_frame(move |mut frame| {
            if let Some(trailers) = frame.trailers_mut()
                && PANICS.load(SeqCst) != self.panics_before
            {
                let failure = Status::internal("the backend had an internal error");
                failure.add_header(trailers).expect("the message is ASCII");
            }
            frame
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures::executor::block_on;
    use http_body_util::Empty;
    use tonic::Code;
    use tonic::codegen::http::HeaderMap;

    use super::*;

    fn outcome(watch: Watch) -> Code {
        let mut trailers = HeaderMap::new();
        Status::ok("").add_header(&mut trailers).unwrap();
        let reply = Body::new(Empty::new().with_trailers(ready(Some(Ok(trailers)))));
        let reply = block_on(watch.guard(reply).collect()).unwrap();
        let status = Status::from_header_map(reply.trailers().unwrap());
        status.unwrap().code()
    }

    #[test]
    fn only_calls_that_span_a_panic_fail() {
        let open = Watch::start();
        panic::catch_unwind(|| panic!("a task failed")).unwrap_err();
        assert_eq!(outcome(open), Code::Internal);
        assert_eq!(outcome(Watch::start()), Code::Ok);
    }
}
