//! Resolves host names from the machine's settings, and never asks a name server.

use std::ffi::{CStr, CString};

use libc::{EAI_NONAME, addrinfo, c_char, c_int};

#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    host: *const c_char,
    service: *const c_char,
    hints: *const addrinfo,
    found: *mut *mut addrinfo,
) -> c_int {
    // SAFETY: our caller passes a string that ends in a zero, or nothing.
    let name = (!host.is_null()).then(|| unsafe { CStr::from_ptr(host) });
    let Some(address) = name.and_then(address_of) else {
        return EAI_NONAME;
    };
    let host = address.as_ptr();
    real!(getaddrinfo(host: *const c_char, service: *const c_char, hints: *const addrinfo, found: *mut *mut addrinfo) -> c_int)
}

fn address_of(name: &CStr) -> Option<CString> {
    let address = *crate::active_settings()?
        .settings
        .hosts
        .get(name.to_str().ok()?)?;
    CString::new(address.to_string()).ok()
}
