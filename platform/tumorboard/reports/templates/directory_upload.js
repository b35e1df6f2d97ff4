// Turns a dropped or chosen directory into one zip, so that the server reads it as the command line reads a directory.
const MAX_ZIP_ENTRIES = 0xffff;
const MAX_ZIP_BYTES = 2 ** 31;
const CRC32_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let remainder = byte;
  for (let bit = 0; bit < 8; bit++) remainder = remainder & 1 ? 0xedb88320 ^ (remainder >>> 1) : remainder >>> 1;
  return remainder;
});

function computeCrc32(bytes) {
  let remainder = -1;
  for (let index = 0; index < bytes.length; index++) remainder = CRC32_TABLE[(remainder ^ bytes[index]) & 0xff] ^ (remainder >>> 8);
  return ~remainder >>> 0;
}

// Returns the little-endian bytes of `fields`, which are [byteCount, value] pairs.
function encodeFields(...fields) {
  return Uint8Array.from(fields.flatMap(([byteCount, value]) => Array.from({ length: byteCount }, (_, index) => (value >>> (8 * index)) & 0xff)));
}

// Returns an uncompressed zip of `entries`, each { path, file }, as a File that is named after their top directory.
async function createZip(entries) {
  const byteCount = entries.reduce((sum, { file }) => sum + file.size, 0);
  if (!entries.length) throw new Error("The directory is empty.");
  if (entries.length > MAX_ZIP_ENTRIES || byteCount > MAX_ZIP_BYTES) {
    throw new Error(`The directory has ${entries.length} files and ${Math.round(byteCount / 2 ** 20)} MiB. Choose one study.`);
  }
  const [localParts, centralParts] = [[], []];
  let offset = 0;
  for (const { path, file } of entries) {
    const name = new TextEncoder().encode(path);
    const crc32 = computeCrc32(new Uint8Array(await file.arrayBuffer()));
    // The version, the UTF-8 flag, no compression, the time and date 1980-01-01, and the lengths.
    const fields = [[2, 20], [2, 0x800], [2, 0], [2, 0], [2, 0x21], [4, crc32], [4, file.size], [4, file.size], [2, name.length], [2, 0]];
    const localHeader = encodeFields([4, 0x04034b50], ...fields);
    localParts.push(localHeader, name, file);
    centralParts.push(encodeFields([4, 0x02014b50], [2, 20], ...fields, [2, 0], [2, 0], [2, 0], [4, 0], [4, offset]), name);
    offset += localHeader.length + name.length + file.size;
  }
  const centralLength = centralParts.reduce((sum, part) => sum + part.length, 0);
  const end = encodeFields([4, 0x06054b50], [4, 0], [2, entries.length], [2, entries.length], [4, centralLength], [4, offset], [2, 0]);
  return new File([...localParts, ...centralParts, end], `${entries[0].path.split("/")[0]}.zip`);
}

// Returns { path, file } for each file at or below the FileSystemEntry `entry`.
async function listEntryFiles(entry) {
  if (entry.isFile) return [{ path: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) }];
  const reader = entry.createReader();
  const files = [];
  // Each call returns only some of the entries, and an empty array at the end.
  for (let children; (children = await new Promise(reader.readEntries.bind(reader))).length; ) {
    files.push(...(await Promise.all(children.map(listEntryFiles))).flat());
  }
  return files;
}

// Returns the files to upload for a drop. Call it within the event, after which `dataTransfer` is empty.
async function readDroppedFiles(dataTransfer) {
  const entries = [...dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.some((entry) => entry.isDirectory)) return [...dataTransfer.files];
  return [await createZip((await Promise.all(entries.map(listEntryFiles))).flat())];
}
