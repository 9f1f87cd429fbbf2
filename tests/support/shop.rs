//! Sets up a live pipeline with a join and a keyless table, from MySQL into MySQL and OpenSearch.

use serde_json::Value;

use super::{Job, Mysql, MysqlSource, OpenSearch, Release, assert_same_rows, transform};

const TABLES: &str = "CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(40), sku INT UNIQUE); \
    CREATE TABLE orders (id INT PRIMARY KEY, product INT, price DECIMAL(8,2), INDEX (product)); \
    CREATE TABLE visits (product INT, n INT, INDEX (product))";
const JOIN: &str = "SELECT o.id, o.product, o.price, p.name FROM orders o \
    LEFT JOIN products p ON p.id = o.product WHERE o.price > 10";

pub struct ShopPipeline {
    pub source: MysqlSource,
    pub mysql: Mysql,
    pub search: OpenSearch,
    pub job: Job,
}

impl ShopPipeline {
    /// A pipeline that has run once on 3 products, 30 visits and 20 orders, of which 9 pass the
    /// filter.
    pub fn small() -> Self {
        let shop = Self::new(MysqlSource::new(Release::Mysql84), Mysql::new(), (20, 3));
        shop.job.once().succeeds();
        shop
    }

    pub fn new(source: MysqlSource, mysql: Mysql, (orders, products): (u32, u32)) -> Self {
        let rows = |count: u32, row: &dyn Fn(u32) -> String| {
            (0..count).map(row).collect::<Vec<_>>().join(", ")
        };
        source.run(&format!(
            "{TABLES}; INSERT products VALUES {}; INSERT orders VALUES {}; INSERT visits VALUES {}",
            rows(products, &|id| format!("({id}, 'p{id}', {id})")),
            rows(orders, &|id| format!("({id}, {}, {})", id % products, id % 50)),
            rows(products * 10, &|id| format!("({}, 0)", id % products)),
        ));
        // The unique key fails if a row is written in an older version than the other rows.
        mysql.run("CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(40), sku INT UNIQUE)");
        let search = OpenSearch::new();
        let job = source.job(&Self::sections(&mysql, &search));
        Self { source, mysql, search, job }
    }

    /// The pipeline's transforms and sinks.
    pub fn sections(mysql: &Mysql, search: &OpenSearch) -> String {
        let join = r#"table = "orders", with = "products", on = { product = "id" }, columns = { name = "name" }, into = "joined""#;
        format!(
            "{}tables = [\"orders\", \"products\"]\n{}tables = [\"joined\"]\n{}{}",
            transform("enrich", join),
            transform("filter", "where = \"price > 10\""),
            mysql.sink(""),
            search.sink("tables = [\"joined\"]"),
        )
    }

    /// Asserts that the targets equal the source's tables, and the join as the source computes it.
    #[track_caller]
    pub fn assert_is_right(&self) {
        self.source.assert_equals(&self.mysql, &["visits"]);
        self.assert_keyed_tables_are_right();
    }

    #[track_caller]
    pub fn assert_keyed_tables_are_right(&self) {
        let Self { source, mysql, search, .. } = self;
        source.assert_equals(mysql, &["orders", "products"]);
        assert_same_rows(
            "joined",
            source.rows(JOIN),
            mysql.rows("SELECT id, product, price, name FROM joined"),
        );
        let row = |text: &String| {
            let document: Value = serde_json::from_str(text).unwrap();
            let (price, name) =
                (document["price"].as_f64().unwrap(), document["name"].as_str().unwrap_or("NULL"));
            format!("{}|{}|{price:.2}|{name}", document["id"], document["product"])
        };
        assert_same_rows(
            "the index",
            source.rows(JOIN),
            search.sources("joined").iter().map(row).collect(),
        );
    }

    /// The sequence number of the latest batch in the MySQL target.
    pub fn sequence(&self) -> u64 {
        self.mysql.number("SELECT MAX(sequence) FROM _cdc_run_position").unwrap_or(0)
    }
}
