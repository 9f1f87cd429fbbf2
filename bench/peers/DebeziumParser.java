import com.fasterxml.jackson.databind.ObjectMapper;
import io.debezium.config.Configuration;
import io.debezium.connector.oracle.OracleConnectorConfig;
import io.debezium.connector.oracle.logminer.parser.LogMinerDmlEntry;
import io.debezium.connector.oracle.logminer.parser.LogMinerDmlParser;
import io.debezium.relational.Column;
import io.debezium.relational.Table;
import io.debezium.relational.TableEditor;
import io.debezium.relational.TableId;
import java.io.PrintWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Times Debezium's parser on the lines of redo.sql, and writes what it finds to result.jsonl. */
public final class DebeziumParser {
    private static final List<String> COLUMNS =
            List.of("ORDER_ID", "ORDER_DATE", "CUSTOMER_NAME", "PRICE", "PRODUCT_ID", "ORDER_STATUS");
    private static final int WARM_UP_ROUNDS = 5;

    private DebeziumParser() {}

    public static void main(String[] arguments) throws Exception {
        TableEditor editor = Table.editor().tableId(new TableId("XE", "SHOP", "ORDERS"));
        COLUMNS.forEach(name -> editor.addColumn(Column.editor().name(name).create()));
        Table table = editor.create();
        Configuration settings = Configuration.create().with("topic.prefix", "shop").build();
        LogMinerDmlParser parser = new LogMinerDmlParser(new OracleConnectorConfig(settings));
        List<String> statements = Files.readAllLines(Path.of("redo.sql"));

        long values = 0;
        for (int round = -WARM_UP_ROUNDS; round < 9; round++) {
            long began = System.nanoTime();
            for (String statement : statements) {
                values += parser.parse(statement, table).getNewValues().length;
            }
            if (round >= 0) {
                System.err.println("figure seconds " + (System.nanoTime() - began) / 1e9);
            }
        }
        System.err.println("figure values " + values);

        ObjectMapper json = new ObjectMapper();
        try (PrintWriter result = new PrintWriter("result.jsonl", "UTF-8")) {
            for (String statement : statements) {
                LogMinerDmlEntry entry = parser.parse(statement, table);
                Map<String, Object> event = new HashMap<>();
                event.put("before", row(entry.getOldValues()));
                event.put("after", row(entry.getNewValues()));
                result.println(json.writeValueAsString(event));
            }
        }
    }

    /** The parser leaves a date as the call of TO_DATE. */
    private static Map<String, String> row(Object[] values) {
        Map<String, String> row = new HashMap<>();
        for (int index = 0; index < values.length; index++) {
            String text = values[index].toString();
            boolean isDate = text.startsWith("TO_DATE(");
            row.put(COLUMNS.get(index), isDate ? text.split("'")[1].replace(' ', 'T') : text);
        }
        return row.isEmpty() ? null : row;
    }
}
