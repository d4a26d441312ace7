//! SHOW GRANTS.

use std::sync::Arc;

use freshet_meta::Account;
use freshet_types::Result;
use itertools::Itertools;

use crate::listing::{Listing, cells};
use crate::result::StatementResult;

/// Lists one GRANT statement for each level at which an account has privileges.
pub fn grants<'a>(
    title: &str,
    accounts: impl IntoIterator<Item = &'a Arc<Account>>,
) -> Result<StatementResult> {
    let mut listing = Listing::of_text(&[title]);
    for account in accounts {
        let name = &account.name;
        if account.grants.is_empty() {
            listing.push(cells![format!("GRANT USAGE ON *.* TO {name}")]);
        }
        for (level, privileges) in &account.grants {
            let privileges = privileges.iter().map(|one| one.name()).format(", ");
            listing.push(cells![format!("GRANT {privileges} ON {level} TO {name}")]);
        }
    }
    listing.into_result()
}
