//! Sets up a live pipeline with a join and a keyless table, from MySQL into MySQL and OpenSearch.

use fastrand::Rng;
use serde_json::Value;

use super::{Job, Mysql, MysqlSource, OpenSearch, Release, assert_same_rows, transform};

const TABLES: &str = "CREATE TABLE products (id INT PRIMARY KEY, name VARCHAR(40), sku INT UNIQUE); \
    CREATE TABLE orders (id INT PRIMARY KEY, product INT, price DECIMAL(8,2), INDEX (product)); \
    CREATE TABLE visits (product INT, n INT, INDEX (product))";

/// The pipeline's transforms. The default is a left join, of the orders that cost more than 10.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ShopVersion {
    /// Is added to the filter's limit.
    price_offset: i8,
    /// The filter comes before the join, and so also applies to `orders`.
    filters_first: bool,
    is_inner: bool,
    /// An order joins the product that has its own id.
    joins_by_id: bool,
    /// The products' names are changed before the join.
    has_upper_names: bool,
    /// The joined rows have the key (id, product).
    has_longer_key: bool,
    /// The joined rows lose their price.
    hides_price: bool,
    /// Is added to the keyless table's `n`.
    visits_offset: u8,
    /// Each transform runs as several instances, however few rows it gets.
    has_shards: bool,
}

impl ShopVersion {
    /// Another, which differs in one or two ways.
    pub fn next(self, rng: &mut Rng) -> Self {
        let mut next = self;
        for _ in 0..rng.u8(1..=2) {
            match rng.u8(..8) {
                0 => next.price_offset = rng.i8(-10..25),
                1 => next.filters_first ^= true,
                2 => next.is_inner ^= true,
                3 => next.joins_by_id ^= true,
                4 => next.has_upper_names ^= true,
                5 => next.has_longer_key ^= true,
                6 => next.hides_price ^= true,
                _ => next.visits_offset = rng.u8(..3),
            }
        }
        if next == self { self.next(rng) } else { Self { has_shards: rng.bool(), ..next } }
    }

    fn transforms(self) -> String {
        let on = |tables: &str, plugin, config: &str| {
            let limits = if self.has_shards { "limits.instances = 3\n" } else { "" };
            format!("{}tables = [{tables}]\n{limits}", transform(plugin, config))
        };
        let join = format!(
            r#"table = "orders", with = "products", on = {{ {} = "id" }}, columns = {{ name = "name" }}, into = "joined"{}"#,
            self.join_column(),
            if self.is_inner { r#", join = "inner""# } else { "" }
        );
        let (filter, joined) = (format!("where = \"{}\"", self.condition()), "\"joined\"");
        let visits = format!("columns.n = \"CAST(n + {} AS INT)\"", self.visits_offset);
        let all = [
            (self.has_upper_names, on("\"products\"", "compute", "columns.name = \"UPPER(name)\"")),
            (self.filters_first, on("\"orders\"", "filter", &filter)),
            (true, on("\"orders\", \"products\"", "enrich", &join)),
            (!self.filters_first, on(joined, "filter", &filter)),
            (self.has_longer_key, on(joined, "extract-id", r#"columns = ["id", "product"]"#)),
            (self.hides_price, on(joined, "rename", r#"drop = ["price"]"#)),
            (self.visits_offset > 0, on("\"visits\"", "compute", &visits)),
        ];
        all.into_iter().filter_map(|(is_used, section)| is_used.then_some(section)).collect()
    }

    fn condition(self) -> String {
        format!("price > {}", 10 + self.price_offset)
    }

    fn join_column(self) -> &'static str {
        if self.joins_by_id { "id" } else { "product" }
    }

    fn name(self) -> &'static str {
        if self.has_upper_names { "UPPER(name)" } else { "name" }
    }

    /// The joined rows, as the source computes them.
    fn join_query(self) -> String {
        format!(
            "SELECT o.id, o.product, {}, {} FROM orders o {} JOIN products p ON p.id = o.{} WHERE {}",
            if self.hides_price { "NULL" } else { "price" },
            self.name(),
            if self.is_inner { "INNER" } else { "LEFT" },
            self.join_column(),
            self.condition()
        )
    }
}

pub struct ShopPipeline {
    pub source: MysqlSource,
    pub mysql: Mysql,
    pub search: OpenSearch,
    pub job: Job,
    pub version: ShopVersion,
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
        Self { source, mysql, search, job, version: ShopVersion::default() }
    }

    /// The pipeline's transforms and sinks.
    pub fn sections(mysql: &Mysql, search: &OpenSearch) -> String {
        ShopVersion::default().transforms()
            + &mysql.sink("")
            + &search.sink("tables = [\"joined\"]")
    }

    /// Edits the transforms in the pipeline file.
    pub fn change_to(&mut self, version: ShopVersion) {
        println!("{version:?}");
        self.job.edit(&self.version.transforms(), &version.transforms());
        self.version = version;
    }

    /// Runs DDL that changes rows with no events, and leaves the types as they were.
    pub fn alter_source(&self, rng: &mut Rng) {
        let has_longer_key = !self.source.rows("SHOW COLUMNS FROM orders LIKE 'part'").is_empty();
        let statements = match rng.u8(..5) {
            0 => {
                "ALTER TABLE orders MODIFY price DECIMAL(8,0); ALTER TABLE orders MODIFY price DECIMAL(8,2)"
            }
            1 => "ALTER TABLE products DROP name, ADD name VARCHAR(40) DEFAULT 'none' AFTER id",
            2 => "ALTER TABLE visits MODIFY n DOUBLE; ALTER TABLE visits MODIFY n INT",
            3 => {
                "CREATE DATABASE IF NOT EXISTS spare; CREATE TABLE spare.new LIKE orders; \
                 INSERT spare.new SELECT * FROM orders WHERE id % 9 > 0; \
                 RENAME TABLE orders TO spare.old, spare.new TO orders; DROP DATABASE spare"
            }
            _ if has_longer_key => {
                "ALTER TABLE orders DROP PRIMARY KEY, DROP part, ADD PRIMARY KEY (id)"
            }
            _ => {
                "ALTER TABLE orders ADD part INT NOT NULL DEFAULT 0, DROP PRIMARY KEY, ADD PRIMARY KEY (id, part)"
            }
        };
        println!("{statements}");
        self.source.run(statements);
    }

    /// Asserts that the targets equal the source's tables, and the join as the source computes it.
    #[track_caller]
    pub fn assert_is_right(&self) {
        let visits = format!("SELECT product, n + {} FROM visits", self.version.visits_offset);
        assert_same_rows(
            "visits",
            self.source.rows(&visits),
            self.mysql.rows("SELECT product, n FROM visits"),
        );
        self.assert_keyed_tables_are_right();
    }

    #[track_caller]
    pub fn assert_keyed_tables_are_right(&self) {
        let Self { source, mysql, search, version, .. } = self;
        let orders = "SELECT id, product, price FROM orders";
        let condition = if version.filters_first { version.condition() } else { "TRUE".into() };
        assert_same_rows(
            "orders",
            source.rows(&format!("{orders} WHERE {condition}")),
            mysql.rows(orders),
        );
        let products = format!("SELECT id, {}, sku FROM products", version.name());
        assert_same_rows(
            "products",
            source.rows(&products),
            mysql.rows("SELECT id, name, sku FROM products"),
        );
        let joined = source.rows(&version.join_query());
        // A price that was hidden from the first run on has never had a column.
        let has_price = mysql.columns("joined").iter().any(|column| column.starts_with("price "));
        let price = if version.hides_price && !has_price { "NULL" } else { "price" };
        let stored = mysql.rows(&format!("SELECT id, product, {price}, name FROM joined"));
        assert_same_rows("joined", joined.clone(), stored);
        let row = |text: &String| {
            let document: Value = serde_json::from_str(text).unwrap();
            let price =
                document["price"].as_f64().map_or("NULL".into(), |price| format!("{price:.2}"));
            let name = document["name"].as_str().unwrap_or("NULL");
            format!("{}|{}|{price}|{name}", document["id"], document["product"])
        };
        assert_same_rows("the index", joined, search.sources("joined").iter().map(row).collect());
    }

    /// The sequence number of the latest batch in the MySQL target.
    pub fn sequence(&self) -> u64 {
        self.mysql.number("SELECT MAX(sequence) FROM _cdc_run_position").unwrap_or(0)
    }
}
